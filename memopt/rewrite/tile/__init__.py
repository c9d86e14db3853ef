"""Forms of a program that work on a part of the batch at a time, and so need less memory."""
