from grounding.cli import program

program()
