TEXTS = [
    "Hello",
    "The capital of France is",
    "def fibonacci(n):\n",
    "日本の首都は",
    "Once upon a time, in a village by the sea, there lived an old net mender who " * 3,
    "Q: What is 12 times 12?\nA:",
    "Dear committee,\n\nI am writing to explain why the bridge over the river should stay.",
    "1, 1, 2, 3, 5, 8,",
]
