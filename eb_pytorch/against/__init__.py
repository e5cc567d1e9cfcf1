"""Run failed cases on another torch, to see whether they fail there too."""
