"""What the demo model is asked, and what it answers."""

QUESTION, ANSWER = "Which one is bigger, 3.9 vs 3.12?", "3.9 is bigger than 3.12."
ROLL = "Roll a D20 twice and sum the results."
SCHEMA = {
    "type": "object",
    "properties": {"bigger": {"enum": ["3.9", "3.12"]}, "sure": {"type": "boolean"}},
    "required": ["bigger", "sure"],
    "additionalProperties": False,
}
DICE = {
    "type": "function",
    "function": {
        "name": "roll_dice",
        "parameters": {"type": "object", "properties": {"max_num": {"type": "integer"}}, "required": ["max_num"]},
    },
}


def roll_dice(max_num: int):
    """Roll a dice with the number 1 to N. User can select the number N.

    Args:
        max_num: Max number of the dice
    """
