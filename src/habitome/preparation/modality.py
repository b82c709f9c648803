"""The ways in which people spell a modality."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

_SYNONYMS = {"PT": "PET", "MRI": "MR"}
_FAMILIES = {
    "CT": r"(CE|NC|NE|LD|HR)?CT|CTA",
    "PET": r"(FDG)?PET|FDG|SUV",
    "MR": r"MR|T[12](W|WI|C|CE|FS|GD)?|FLAIR|STIR|DWI|DCE",
}


def modality_name(text: str) -> str:
    """One spelling for each modality. Sequences and phases stay apart.

    >>> [modality_name(text) for text in ("ct.", "PT", "mri t1", "MR-T2")]
    ['CT', 'PET', 'MR_T1', 'MR_T2']
    """
    words = re.findall(r"[^\s_-]+", unicodedata.normalize("NFKC", text).upper().rstrip("."))
    return "_".join(_SYNONYMS.get(word, word) for word in words)


def modality_family(name: str) -> str:
    """CT, PET or MR; empty where the name says none of them, or two.

    >>> [modality_family(name) for name in ("CT_VENOUS", "T2W", "ADC", "PET/CT")]
    ['CT', 'MR', '', '']
    """
    words = re.split(r"[\W_]+", modality_name(name))
    named = [family for family, known in _FAMILIES.items() if any(re.fullmatch(known, word) for word in words)]
    return named[0] if len(named) == 1 else ""


def matching_modalities(wanted: Sequence[str], held: Collection[str]) -> dict[str, str]:
    """For each wanted modality that is held, its name there. A lone one matches if a side leaves it unstated.

    >>> matching_modalities(["CT"], [""]), matching_modalities(["CT", "PET"], ["PET", "MR"])
    ({'CT': ''}, {'PET': 'PET'})
    """
    if len(wanted) == len(held) == 1 and "" in (*wanted, *held):
        return dict(zip(wanted, held, strict=True))
    return {modality: modality for modality in wanted if modality in held}


def reference_first(modalities: Iterable[str]) -> list[str]:
    """CT, MR, others, then PET: the first gives the mask and the grid, so it should be the sharpest."""
    sharpest_first = ("CT", "MR", "", "PET")
    return sorted(set(modalities), key=lambda name: (sharpest_first.index(modality_family(name)), name))
