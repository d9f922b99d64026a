"""The forms in which models write tool calls. Each is one file, and one entry here."""

from ..form import Form
from .hermes import HermesForm
from .kimi import KimiForm
from .llama import LlamaForm
from .xml import XmlForm

FORMS: dict[str, type[Form]] = {"xml": XmlForm, "json": HermesForm, "kimi": KimiForm, "llama": LlamaForm}


def form_shown_in(text: str) -> type[Form] | None:
    """The first form that a prompt, or else a template's source, shows."""
    return next((form for form in FORMS.values() if form.is_shown_in(text)), None)
