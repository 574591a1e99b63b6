"""Folding each BatchNorm into the convolution before it."""

from collections import Counter
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval


def fold_batch_norms(module: nn.Module, example: Tensor) -> None:
    """Change a module in eval mode, in place. The pairs are found by running it, so it need not be traceable.

    A run cannot show that a convolution's result is also used elsewhere, so check the outputs afterwards.
    """
    # Subclasses do more than their parents, such as standardising weights or applying an activation.
    layers = [part for part in module.modules() if type(part) in (nn.Conv2d, nn.BatchNorm2d)]
    calls: Counter[nn.Module] = Counter()
    results: dict[Tensor, nn.Conv2d] = {}
    pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []

    def record(layer: Any, inputs: tuple[Tensor, ...], result: Tensor) -> None:
        calls[layer] += 1
        if isinstance(layer, nn.Conv2d):
            results[result] = layer
        elif inputs[0] in results and layer.track_running_stats:
            pairs.append((results[inputs[0]], layer))

    if not any(isinstance(layer, nn.BatchNorm2d) for layer in layers):
        return
    hooks = [layer.register_forward_hook(record) for layer in layers]
    module(example)
    for hook in hooks:
        hook.remove()

    replacements: dict[nn.Module, nn.Module] = {}
    for (conv, norm), count in Counter(pairs).items():
        if count == calls[conv] == calls[norm] and conv not in replacements:
            replacements |= {conv: fuse_conv_bn_eval(conv, norm), norm: nn.Identity()}
    for parent in list(module.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements:
                setattr(parent, name, replacements[child])
