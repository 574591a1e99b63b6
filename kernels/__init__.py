"""Triton kernels and their launchers. They know tensors, not models."""

if __name__ == "kernels":
    # Python was started in a checkout, where this folder hides Hugging Face's `kernels`. transformers imports
    # that package, so it takes this one's place. Ours is always imported as `hypermix_fast.kernels`.
    import sys
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec
    from pathlib import Path

    _checkout = Path(__file__).resolve().parents[1]
    _spec = PathFinder.find_spec(
        __name__, [entry for entry in sys.path if Path(entry).resolve() != _checkout]
    )
    if _spec and _spec.loader:
        sys.modules[__name__] = module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[__name__])
