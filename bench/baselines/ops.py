"""Each op as batched eager torch, with no checks."""

import torch


def episode_mixup(x, y, first, second, lam):
    episode = torch.arange(len(x), device=x.device)[:, None]
    x_lam, y_lam = lam.view(*lam.shape, *[1] * (x.ndim - 2)), lam[..., None]
    return (
        x_lam * x[episode, first] + (1 - x_lam) * x[episode, second],
        y_lam * y[episode, first] + (1 - y_lam) * y[episode, second],
    )


def aggregate_codes(codes, labels):
    return (labels / labels.sum(1, keepdim=True)).mT @ codes


def softmax_max(logits):
    return logits.softmax(-1).max(-1)


def class_logits(features, weights):
    return features @ weights[..., :-1].mT + weights[:, None, :, -1]


def score_queries(features, weights):
    return softmax_max(class_logits(features, weights))


def episode_loss(codes, support_labels, features, query_labels):
    logits = class_logits(features, aggregate_codes(codes, support_labels))
    return -(query_labels * logits.log_softmax(-1)).sum(-1)


def score_episodes(codes, features, support, queries):
    return score_queries(features[queries], codes[support].mean(2))


def augment_images(images, index, params, mean, std, lam=None):
    """One gather does the crop, the flip and the rotation."""
    size, params = images.shape[1], params.reshape(-1, 7)
    down, right, flip, rotations = params[:, :4].long().T[..., None, None]
    steps = torch.arange(size, device=images.device)
    y, x = steps[:, None], steps[None, :]
    y, x = torch.where(rotations % 2 == 1, x, y), torch.where(rotations % 2 == 1, size - 1 - y, x)
    y = torch.where(rotations >= 2, size - 1 - y, y) + down
    x = torch.where((rotations >= 2) ^ (flip == 1), size - 1 - x, x) + right
    rows, columns = y.clamp(0, size - 1), x.clamp(0, size - 1)
    pixels = images[index.reshape(-1, 1, 1), rows, columns] * ((rows == y) & (columns == x))[..., None]
    brightness, contrast, saturation = params[:, 4:].T[..., None, None, None]
    pixels = (pixels * brightness).clamp(0, 255)
    pixels = _grey(pixels).mean((1, 2), keepdim=True).lerp(pixels, contrast).clamp(0, 255)
    pixels = _grey(pixels).lerp(pixels, saturation).clamp(0, 255)
    if lam is not None:
        pixels = pixels[1::2].lerp(pixels[::2], lam[:, None, None, None])
    return ((pixels - mean) / std).permute(0, 3, 1, 2)


def _grey(pixels):
    return 0.2989 * pixels[..., :1] + 0.587 * pixels[..., 1:2] + 0.114 * pixels[..., 2:]
