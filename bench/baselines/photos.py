"""Labelling photos with timm behind a DataLoader: cosine similarity to each class's mean."""

import copy

import torch
from PIL import Image
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

_BATCH = 64


class Photos(Dataset):
    """With `draft`, JPEG files are decoded at a reduced size, which is several times faster."""

    def __init__(self, paths, size, draft):
        self.paths, self.size, self.draft = paths, size, draft
        resize = transforms.Resize(size, transforms.InterpolationMode.BICUBIC)
        self.transform = transforms.Compose([resize, transforms.CenterCrop(size), transforms.PILToTensor()])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            if self.draft:
                image.draft("RGB", (self.size, self.size))
            return self.transform(image.convert("RGB"))


class NearestMean:
    """`tuned` means reduced decoding, and fp16 weights on a GPU. Without it, this is the reference."""

    def __init__(self, backbone, support, device, tuned):
        self.size, self.device, self.tuned = backbone.image_size, device, tuned
        self.dtype = torch.float16 if tuned and device.type == "cuda" else torch.float32
        self.network = copy.deepcopy(backbone.network).to(device, self.dtype).eval()
        self.mean, self.std = (part.to(device)[:, None, None] for part in (backbone.mean, backbone.std))
        folders = sorted(support.iterdir())
        self.classes = [folder.name for folder in folders]
        means = [self.embed(self.loader(sorted(folder.iterdir()))).mean(0) for folder in folders]
        self.means = normalize(torch.stack(means))

    def loader(self, paths, workers=0):
        """The workers are started once, and then serve every pass."""
        options = {"pin_memory": self.device.type == "cuda", "persistent_workers": workers > 0}
        return DataLoader(Photos(paths, self.size, self.tuned), _BATCH, num_workers=workers, **options)

    @torch.no_grad()
    def embed(self, loader):
        batches = ((images.to(self.device, non_blocking=True) - self.mean) / self.std for images in loader)
        return normalize(torch.cat([self.network(batch.to(self.dtype)) for batch in batches]).float())

    def cosines(self, loader):
        return self.embed(loader) @ self.means.T

    def predict(self, loader):
        """Each photo's nearest class, and its cosine."""
        cosines, best = self.cosines(loader).max(1)
        return [self.classes[number] for number in best.tolist()], cosines.tolist()
