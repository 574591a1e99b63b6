"""Use a network that returns a dict, with its earlier stages: `python own_adapter.py DATA OUT`."""

import sys

from torch import nn

import hypermix_fast as hm


class Encoder(nn.Module):
    """Somebody else's network, which we cannot change."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 16, 3, stride=2), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(16, 32, 3, stride=2), nn.ReLU())

    def forward(self, x):
        fine = self.first(x)
        return {"fine": fine, "coarse": self.second(fine)}


class EncoderAdapter(hm.Adapter):
    def features(self, network, x):
        return network(x)["coarse"]

    def stages(self, network, x):
        return list(network(x).values())

    def transfer_stages(self, network):
        return 2

    def build(self, description, image_size):
        return Encoder()


data, out = sys.argv[1:]
backbone = hm.Backbone(Encoder(), image_size=16, adapter=EncoderAdapter())
trained = hm.train(data, backbone, out, steps=20)
model = hm.load(out, adapter=EncoderAdapter())  # The adapter builds the network that gets the saved weights.
report = hm.evaluate(model, data)
print(report)
