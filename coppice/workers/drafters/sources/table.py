"""Which sources a pair drafts from, in the order in which they take their turns."""

from .copies import CopySource
from .dflash import DFlashSource
from .filler import Filler
from .mtp import MtpSource
from .mtp_help import MtpHelp
from .parent_head import ParentSource
from .product_head import ProductSource
from .source import Setting, Source
from .weaver import WeaverSource


def first_source(setting: Setting) -> Source:
    method = setting.pair.speculation.method
    return DFlashSource(setting) if method.dflash else MtpSource(setting) if method.mtp else Filler(setting)


def load_sources(setting: Setting) -> list[Source]:
    speculation = setting.pair.speculation
    first = first_source(setting)
    sources = [first]
    head = setting.spec.head or speculation.learned_head
    if setting.spec.weaver:
        sources.append(WeaverSource(setting))
    if head and head.kind == "parent":  # beside Weaver, a learnt one that stands in for it
        sources.append(ParentSource(setting, head))
    elif head and isinstance(first, DFlashSource):
        sources.append(ProductSource(setting, head, first))
    if speculation.method.mtp_helps:
        sources.append(MtpHelp(setting, sources[-1].ranked))
    if speculation.copies:
        sources.append(CopySource(setting))
    return sources
