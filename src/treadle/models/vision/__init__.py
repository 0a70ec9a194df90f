"""Vision towers, one file for each family. A tower turns a tile of an image into vectors that stand in for tokens."""
