"""Random views of a batch, for the methods that train on them. Each example gets a draw of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_noisy._checks import check_range, check_rate

__all__ = ["FeatureAugmentation", "ImageAugmentation", "StrongAugmentation"]


class ImageAugmentation(nn.Module):
    """Shift ``[B, channels, height, width]`` pictures. torchvision's transforms would shift all alike.

    Args:
        shift: The largest shift, as a share of the shorter side.
        flip: Also mirror half of them. Right for photographs, wrong for digits and letters.
    """

    def __init__(self, shift: float = 0.125, flip: bool = False) -> None:
        super().__init__()
        self.shift, self.flip = check_rate(shift, "shift"), flip

    def forward(self, pictures: Tensor) -> Tensor:
        size, channels, height, width = pictures.shape
        margin = int(self.shift * min(height, width))
        device = pictures.device
        views = F.pad(pictures, (margin,) * 4, mode="reflect")
        top, left = torch.randint(2 * margin + 1, (2, size, 1, 1, 1), device=device)
        rows = top + torch.arange(height, device=device)[:, None]
        columns = left + torch.arange(width, device=device)
        if self.flip:
            columns = torch.where(torch.rand(size, 1, 1, 1, device=device) < 0.5, columns.flip(3), columns)
        views = views.gather(2, rows.expand(-1, channels, -1, views.shape[3]))
        return views.gather(3, columns.expand(-1, channels, height, -1))


class FeatureAugmentation(nn.Module):
    """Add Gaussian noise to feature vectors.

    Args:
        noise: Its deviation, as a share of each feature's deviation within the batch.
    """

    def __init__(self, noise: float = 0.3) -> None:
        super().__init__()
        self.noise = check_range(noise, "noise")

    def forward(self, features: Tensor) -> Tensor:
        deviation = (features - features.mean(0)).square().mean(0).sqrt()
        return features.addcmul(torch.randn_like(features), deviation, value=self.noise)


class StrongAugmentation(nn.Module):
    """A view that is hard to recognise. Pictures are shifted, change contrast and brightness, and lose a square.

    It stands in for RandAugment, which needs pixels that have not been standardised. Other inputs get twice the noise
    of :class:`FeatureAugmentation`.

    Args:
        flip: Also mirror half of the pictures.
    """

    def __init__(self, flip: bool = False) -> None:
        super().__init__()
        self._pictures = ImageAugmentation(flip=flip)
        self._features = FeatureAugmentation(0.6)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 4:
            return self._features(inputs)
        views = self._pictures(inputs)
        height, width = inputs.shape[2:]
        device = inputs.device
        contrast, brightness, top, left = torch.rand(4, len(inputs), 1, 1, 1, device=device)
        deviation, mean = torch.std_mean(views, (1, 2, 3), correction=0, keepdim=True)
        views = mean + (views - mean) * (0.5 + contrast) + deviation * (brightness - 0.5)
        rows = (torch.arange(height, device=device)[:, None] / height - top).abs() < 0.25
        columns = (torch.arange(width, device=device) / width - left).abs() < 0.25
        return torch.where(rows & columns, mean, views).to(inputs.dtype)
