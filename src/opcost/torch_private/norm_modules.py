"""Subclasses of torch's norm modules that keep torch's checks and bookkeeping, but not its arithmetic."""

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm


class InstanceNormBase(_InstanceNorm):
    """An instance norm module whose subclass supplies the arithmetic as `normalise`."""

    def normalise(self, batch: Tensor) -> Tensor:
        raise NotImplementedError

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        return self.normalise(input)


class BatchNormBase(_BatchNorm):
    """A batch norm module whose subclass supplies the arithmetic as `normalise`."""

    def normalise(
        self, batch: Tensor, mean: Tensor | None, var: Tensor | None, own_statistics: bool, momentum: float
    ) -> Tensor:
        """Normalise ``batch`` by its own statistics if ``own_statistics``, else by ``mean`` and ``var``."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        """Choose statistics and momentum as torch does. With no momentum, all batches weigh equally."""
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        momentum = 0.0 if self.momentum is None else float(self.momentum)
        batches = self.num_batches_tracked
        if self.training and not self.track_running_stats:
            return self.normalise(input, None, None, True, momentum)
        if self.training and batches is not None:
            batches.add_(1)
            if self.momentum is None:
                momentum = 1 / float(batches)
        mean = self.running_mean
        return self.normalise(input, mean, self.running_var, self.training or mean is None, momentum)
