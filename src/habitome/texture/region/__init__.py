"""The features of a whole region: one value each, where the rest of `texture` gives one for every
voxel.
"""
