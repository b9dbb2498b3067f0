"""The programs that Farhand is compared with, each set up at its best."""
