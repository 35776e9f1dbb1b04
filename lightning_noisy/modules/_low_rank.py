"""The low-rank multi-label model (Yu et al., ICML 2014)."""

from torch import Tensor, nn

from lightning_noisy._checks import check_count


class LowRankHead(nn.Module):
    """A linear layer whose matrix is the product of two thin ones, so that related labels share what they learn.

    Use it as a whole model or as a network's last layer. ``MultiLabelNoisyClassifier(trace_penalty=...)``
    finds it there.

    Args:
        in_features: The width of its input.
        num_classes: The number of labels.
        rank: The inner width.
        bias: Add an unpenalised offset to each label, which the paper's model lacks.

    >>> LowRankHead(100, 20, rank=3).weight.shape
    torch.Size([20, 100])
    """

    def __init__(self, in_features: int, num_classes: int, rank: int, bias: bool = True) -> None:
        super().__init__()
        self.down = nn.Linear(check_count(in_features, "in_features"), check_count(rank, "rank"), bias=False)
        self.up = nn.Linear(rank, check_count(num_classes, "num_classes"), bias=bias)

    @property
    def weight(self) -> Tensor:
        """The ``[num_classes, in_features]`` product."""
        return self.up.weight @ self.down.weight

    def forward(self, inputs: Tensor) -> Tensor:
        return self.up(self.down(inputs))

    def penalty(self) -> Tensor:
        """Half the factors' squared norms: at least the product's trace norm, and equal to it at a minimum."""
        return (self.down.weight.square().sum() + self.up.weight.square().sum()) / 2
