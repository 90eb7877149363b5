"""All models of an exam, on one device."""

from typing import Any

from lungcad_core.learning.models import load_model

TASKS = {"lungs": "lungs", "lobes": "lobes", "nodule": "nodule", "pattern": "ild"}
"""The model card's task for each role in a `ModelSet`."""


class ModelSet:
    """Each model is a shipped name, a file or a loaded model; None selects the shipped default.

    A model is loaded on first use, so creating the set does not import torch.
    """

    def __init__(
        self,
        device: str = "auto",
        *,
        nodule: Any = None,
        pattern: Any = None,
        lungs: Any = None,
        lobes: Any = None,
    ) -> None:
        self.device = device
        self._sources = {"lungs": lungs, "lobes": lobes, "nodule": nodule, "pattern": pattern}
        self._loaded: dict[tuple[str, Any], Any] = {}

    @property
    def lungs(self) -> Any:
        return self._get_model("lungs")

    @property
    def lobes(self) -> Any:
        return self._get_model("lobes")

    @property
    def nodule(self) -> Any:
        """Segments and rates nodules."""
        return self._get_model("nodule")

    @property
    def detector(self) -> Any:
        """`nodule` or, if that model cannot detect, the shipped one."""
        return self.nodule if hasattr(self.nodule, "find_candidates") else self._load_model("nodule", None)

    @property
    def pattern(self) -> Any:
        return self._get_model("pattern")

    def with_models(self, **sources: Any) -> "ModelSet":
        """A set in which the roles named in `sources` are replaced. It shares the other loaded models."""
        result = ModelSet(self.device, **self._sources | sources)
        result._loaded = {key: model for key, model in self._loaded.items() if key[0] not in sources}
        return result

    def get_choice(self, role: str) -> Any:
        """The role's model if it is loaded, or else its name or file. This loads nothing."""
        source = self._sources[role]
        return source if hasattr(source, "card") else self._loaded.get((role, source), source)

    def load_all(self) -> None:
        for role in TASKS:
            self._get_model(role)

    def _get_model(self, role: str) -> Any:
        source = self._sources[role]
        if hasattr(source, "card"):
            source.card.require_task(TASKS[role])
            return source
        return self._load_model(role, source)

    def _load_model(self, role: str, source: Any) -> Any:
        if (role, source) not in self._loaded:
            self._loaded[role, source] = load_model(source, TASKS[role], self.device)
        return self._loaded[role, source]
