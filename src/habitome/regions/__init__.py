"""Radiomics of whole regions: a lesion, each of its habitats, and rings of the tissue around it."""
