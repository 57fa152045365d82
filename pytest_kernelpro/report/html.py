def render(results, targets):
    return ""
