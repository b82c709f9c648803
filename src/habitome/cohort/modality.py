"""The ways in which people spell a modality."""

import re
import unicodedata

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
    found = [family for family, known in _FAMILIES.items() if any(re.fullmatch(known, word) for word in words)]
    return found[0] if len(found) == 1 else ""
