class RulesAgent:
    def __init__(self, f, a):
        self.a = a

    def act(self, o):
        return len(self.a) - 1
