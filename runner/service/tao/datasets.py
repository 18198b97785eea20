"""TAO's actions on a data set. The experiments read labels as they are, so none of them has work to do."""

from runner.service.errors import Refused
from runner.service.tao.specs import Field, Form

# Notebooks reach into `kitti_config`, so it has to be there.
_CONVERT = Form({"kitti_config.image_extension": Field(".png", used=False)}, lambda values: {}, is_open=True)
_ANY = Form({}, is_open=True)
FORMS = {"convert": _CONVERT, "convert_and_index": _CONVERT, "augment": _ANY, "kmeans": _ANY}


def form(action: str) -> Form:
    if action not in FORMS:
        raise Refused(f"A data set has no action {action[:40]!r}. It has: {', '.join(FORMS)}.")
    return FORMS[action]
