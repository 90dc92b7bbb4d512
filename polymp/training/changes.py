"""Working out what a change of the model means for its sharded weights, or refusing it."""

from __future__ import annotations

from polymp.engine.job import Job
from polymp.errors import SetupError
from polymp.interfaces.types import Shape
from polymp.native import walking
from polymp.native.fingerprint import Fingerprint

_WAY_OUT = "Undo that, or make the change on trainer.whole_model() and give it to a new Trainer."


class KnownModel(Fingerprint):
    """A job's model as its engine knows it."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.model)
        self._job = job
        slots = [slot for slot in job.stages.slots if slot.is_parameter]
        self._whole_shapes = {id(slot.tensor): job.stages.shapes[slot.name] for slot in slots}
        self._shapes_by_layer: dict[int, dict[str, Shape]] = {id(each): {} for each in self.layers}
        for slot in slots:
            self._shapes_by_layer[id(slot.owner)][slot.key] = job.stages.shapes[slot.name]

    def intact_shapes(self) -> dict[int, Shape]:
        """Return the whole shape of each parameter that is still known, by its `id`.

        Any other parameter is whole as it stands. If one may be made from a shard, this raises.
        """
        if self._job.mesh.pp_size > 1 and (self.has_other_members() or self.reformed()):
            raise SetupError(
                "The model's layers or parameters have changed, but under pipeline parallel "
                f"weights can only be frozen or unfrozen. {_WAY_OUT}"
            )
        before, intact = self.shapes(), dict[int, Shape]()
        for slot in walking.slots(self._job.model):
            if not slot.is_parameter:
                continue
            if before.get(key := id(slot.tensor)) == tuple(slot.tensor.shape):
                intact[key] = self._whole_shapes[key]
            elif walking.is_sharded(slot.owner) and not self._is_whole(slot):
                raise SetupError(
                    f"{slot.name} is new in a layer whose weights ZeRO 3 has sharded, and may have "
                    "been made from a shard. There a parameter can be added, or replaced by one of "
                    f"its whole shape; or else replace the layer. {_WAY_OUT}"
                )
        return intact

    def _is_whole(self, slot: walking.Slot) -> bool:
        shapes = self._shapes_by_layer.get(id(slot.owner))
        if shapes is None:  # it left the model, and has come back
            return False
        if slot.key in shapes:
            return tuple(slot.tensor.shape) == shapes[slot.key]
        return shapes.keys() <= slot.table.keys()  # unlike after `weight_norm`
