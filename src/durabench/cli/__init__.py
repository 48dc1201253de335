"""The command line: each command has one small file, which reads its flags and calls the layers below."""
