"""Speech to text: audio files, their windows, and the transcript of those."""
