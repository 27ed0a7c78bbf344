"""What the tests of the build and of installing share."""

import shutil

from paddle_moe_dispatch._native.build import cache, workspace
from paddle_moe_dispatch._native.build.recipe import Settings
from support import paddle

MAIN_JOB = (
    "import paddle_moe_dispatch as pmd, paddle;"
    "x, ids = paddle.to_tensor([[1.], [2.]]), paddle.to_tensor([1, 0]);"
    "print(pmd.moe_a2a_dispatch(x, ids, 2)[0].tolist())"
)
# Appended to MAIN_JOB, this needs a module besides the core.
MODULE_JOB = "; assert pmd.expert_choice_route(x[None], 1)[0].tolist() == [[0], [-1]]"


def cache_with_objects_only(folder):
    """A cache that holds no library, but this run's objects, so that a build there only links."""
    cache.Libraries().ensure_all()
    name = f"workspaces/{Settings.current(paddle.is_compiled_with_cuda()).workspace_name()}"
    with workspace.locked(cache.cache_folder() / name) as original:
        shutil.copytree(original, folder / name)
    return {"PADDLE_MOE_DISPATCH_CACHE": str(folder)}


def modules_in(folder):
    return sorted(path.name.partition("-")[0] for path in folder.glob("*.so"))
