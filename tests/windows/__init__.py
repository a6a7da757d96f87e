"""The tests that run on Windows, and the program that runs them under Wine."""
