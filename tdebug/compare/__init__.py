class Difference:
    pass
