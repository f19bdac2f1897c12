"""Vector instructions beside their scalar meanings, one file for each instruction set."""
