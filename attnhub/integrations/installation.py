"""`install()` and `uninstall()`: attnhub for a whole process."""

from attnhub.integrations import hooks, redirection


def install() -> None:
    """Send PyTorch's `scaled_dot_product_attention` to attnhub on every thread. Further calls do nothing.

    What attnhub cannot serve, and what is pinned with `sdpa_kernel`, stays with PyTorch. transformers and diffusers
    get the backend "attnhub" once they are imported. `flash_attn`, `flash_attn_interface` and `xformers` become
    importable where the real package is absent or cannot load.
    """
    redirection.set_installed(True)
    hooks.add()


def uninstall() -> None:
    """Undo `install()`. Models that were given "attnhub" by name keep it, as does code that has imported a stand-in."""
    redirection.set_installed(False)
    hooks.remove()
