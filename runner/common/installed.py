"""Telling the files that pip has installed from the user's own."""

# The second is Debian's name, which Colab and NVIDIA's containers have too.
FOLDERS = ("site-packages", "dist-packages")


def is_installed(file: str) -> bool:
    return any(name in file for name in FOLDERS)
