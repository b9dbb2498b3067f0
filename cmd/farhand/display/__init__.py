"""What the command line prints: terminal output, live progress, transcripts and summaries."""
