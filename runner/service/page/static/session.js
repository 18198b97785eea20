// Logging in and out. All of a browser's tabs share the login, so that a link opens without another.

const SESSION = `runner ${location.pathname}`;

function showLogin(message = "") {
  localStorage.removeItem(SESSION);
  app.isClosed = true;
  const key = h("input", {
    type: "password",
    placeholder: "API key",
    ariaLabel: "API key",
    required: true,
    autocomplete: "current-password",
  });
  const notice = h("p", { role: "alert" }, message);
  async function onsubmit(event) {
    event.preventDefault();
    try {
      const granted = await request("api/v1/login", { method: "POST", body: { key: key.value.trim() } });
      localStorage.setItem(SESSION, JSON.stringify(granted));
      location.reload();
    } catch (error) {
      setText(notice, error.status ? error.message : "The server does not answer.");
    }
  }
  document.title = "runner";
  document.body.replaceChildren(
    h("form", { className: "login", onsubmit }, h("h1", {}, "runner"), key, h("button", {}, "Log in"), notice),
  );
  key.focus();
}

async function logOut(session) {
  app.isClosed = true;
  try {
    await request("api/v1/logout", { method: "POST", token: session.token });
    showLogin();
  } catch (error) {
    showLogin(error.status === 401 ? "" : "This browser has logged out, but the server could not be told.");
  }
}

async function showUser(source, element) {
  try {
    setText(element, (await source.ask("page/user")).name);
  } catch {
    if (!app.isClosed) setTimeout(() => showUser(source, element), POLL_MILLISECONDS);
  }
}

function enter(session) {
  const source = new ServerSource(session, (message) => app.isClosed || showLogin(message));
  const user = h("span", { id: "user", className: "faint" });
  const leave = h("button", { className: "small", onclick: () => logOut(session) }, "Log out");
  app.start(source, h("header", {}, h("a", { href: address.of(null) }, "runner"), user, leave));
  showUser(source, user);
}

addEventListener("storage", (event) => event.key === SESSION && location.reload());
if (localStorage.getItem(SESSION)) enter(JSON.parse(localStorage.getItem(SESSION)));
else showLogin();
