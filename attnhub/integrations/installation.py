"""`install()` and `uninstall()`: attnhub for a whole process."""

from attnhub.call.check_scalars import flag
from attnhub.integrations import hooks, permissions, redirection


def install(*, allow_int8: bool = False) -> None:
    """Send PyTorch's `scaled_dot_product_attention` to attnhub on every thread.

    What attnhub cannot serve, and what is pinned with `sdpa_kernel`, stays with PyTorch. transformers and diffusers
    get the backend "attnhub" once they are imported. `flash_attn`, `flash_attn_interface` and `xformers` become
    importable where the real package is absent or cannot load.

    Args:
        allow_int8: As in `attention`, for PyTorch's function and diffusers' backend. A further call changes only this.
    """
    permissions.installed = flag("allow_int8", allow_int8)
    redirection.set_installed(True)
    hooks.add()


def uninstall() -> None:
    """Undo `install()`. Models that were given "attnhub" by name keep it, as does code that has imported a stand-in."""
    permissions.installed = False
    redirection.set_installed(False)
    hooks.remove()
