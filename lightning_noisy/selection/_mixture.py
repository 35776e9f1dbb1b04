"""Splitting losses into clean and noisy with a mixture of two Gaussians."""

import warnings

import torch
from torch import Tensor


def clean_probability(losses: Tensor) -> Tensor:
    """Each example's posterior under the component with the lower mean, as in DivideMix.

    Equal losses are all clean, and a non-finite one is not.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    finite = losses.isfinite()
    result = finite.float()
    values = losses[finite].detach().cpu().double()
    if len(values) < 2 or values.min() == values.max():
        return result
    scaled = ((values - values.min()) / (values.max() - values.min()))[:, None].numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        mixture = GaussianMixture(2, max_iter=10, tol=1e-2, reg_covar=5e-4, random_state=0).fit(scaled)
    result[finite] = torch.from_numpy(mixture.predict_proba(scaled)[:, mixture.means_.argmin()]).to(result)
    return result


def sharpen(probs: Tensor, temperature: float = 0.5) -> Tensor:
    """Raise each row to the power ``1 / temperature`` and renormalise.

    >>> sharpen(torch.tensor([[0.5, 0.3, 0.2]]))
    tensor([[0.6579, 0.2368, 0.1053]])
    """
    return (probs.log() / temperature).softmax(1)
