"""The input and output processors: prompts and images to requests, and token events to text."""
