"""What the library needs to know about a kind of network."""

from typing import Any, ClassVar

from torch import Tensor, nn

from hypermix_fast.common.errors import InputError


class Adapter:
    """Tells a `Backbone` how to call a network, where its stages are, and how to rebuild it.

    This base class fits any module that returns features, and assumes nothing else about it. Subclass it
    for a network that returns something else, or that has earlier stages worth using.

    Attributes:
        channels_last: The network accepts channels-last tensors. Those are faster, but `view()` refuses them.
        capturable: Its forward pass never waits for the GPU, so it can be compiled and replayed as a graph.
        any_size: It takes images of any size, so pretraining may start on smaller ones.
        scale_free: A normalisation follows every convolution, so Muon may rescale the filters.
    """

    channels_last: ClassVar[bool] = False
    capturable: ClassVar[bool] = False
    any_size: ClassVar[bool] = False
    scale_free: ClassVar[bool] = False

    def features(self, network: Any, x: Tensor) -> Tensor:
        """The network's output: features [B, D], or a map [B, D, h, w] to average.

        Args:
            network: The backbone's network.
            x: Normalised images [B, 3, H, W].
        """
        output: Tensor = network(x)
        return output

    def stages(self, network: Any, x: Tensor) -> list[Tensor]:
        """The output of every stage, earliest first. The last must be what `features` returns.

        Args:
            network: The backbone's network.
            x: Normalised images [B, 3, H, W].
        """
        return [self.features(network, x)]

    def early_dim(self, network: Any) -> int:
        """The number of early features, or 0 if the network has none.

        A vision transformer's early features are its class token after a quarter of its blocks. They keep
        the colour and texture that tell similar objects apart.

        Args:
            network: The backbone's network.
        """
        return 0

    def with_early(self, network: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """`features`, and the early features [B, early_dim] from the same pass, if the network has any.

        Args:
            network: The backbone's network.
            x: Normalised images [B, 3, H, W].
        """
        raise InputError(f"{type(self).__name__} has no with_early method")

    def transfer_stages(self, network: Any) -> int:
        """How many of the last stages the default head joins.

        Earlier stages of a CNN keep details that its own classes did not need, and that new classes may.

        Args:
            network: The backbone's network.
        """
        return 1

    def describe(self, network: Any) -> dict[str, Any]:
        """What a saved model's config.json records about the network.

        Args:
            network: The backbone's network.
        """
        own = {} if type(self) is Adapter else {"adapter": type(self).__name__}
        return {"kind": "custom", "name": type(network).__name__, **own}

    def build(self, description: dict[str, Any], image_size: int) -> nn.Module:
        """A new network of the described kind, into which `load` puts the saved weights.

        Args:
            description: What `describe` returned.
            image_size: The side of the saved model's images.
        """
        name = description["name"]
        raise InputError(
            f"this model's backbone is your own {name}, and a saved folder holds no code: "
            f"open it in Python with hm.load(folder, network={name}(...)), and pass that as the model"
        )
