"""The prompts on which speculation is measured. They were fixed before anything was tuned."""

_INVENTORY = '''def restock(inventory, deliveries):
    """Add each delivery to the inventory and return the items that are still low."""
    for delivery in deliveries:
        name = delivery["name"]
        if name not in inventory:
            inventory[name] = {"count": 0, "minimum": delivery.get("minimum", 5)}
        inventory[name]["count"] += delivery["count"]
    low = []
    for name, entry in inventory.items():
        if entry["count"] < entry["minimum"]:
            low.append((name, entry["minimum"] - entry["count"]))
    return sorted(low, key=lambda pair: -pair[1])
'''
_QUEUE = """class RetryQueue {
  constructor(limit) {
    this.limit = limit;
    this.jobs = [];
  }

  async drain() {
    while (this.jobs.length > 0) {
      var job = this.jobs.shift();
      try {
        await job.run();
      } catch (error) {
        job.attempts += 1;
        if (job.attempts < this.limit) this.jobs.push(job);
        else console.log("giving up on " + job.name);
      }
    }
  }
}
"""
_NOTICE = """The library will close for repairs on 3 March and open again on 14 April. The roof over the reading room \
has leaked since the autumn storms, and the wiring in the basement no longer meets the safety rules. Books that are \
due during the closure may be kept without a fine until the end of April. A van with about two thousand titles will \
stand in the market square on Tuesdays and Fridays. The children's story hour moves to the town hall, where it begins \
at ten instead of eleven. Volunteers who can help to pack the local history collection should write to the front desk \
before 20 February."""
_RULES = """Guests must show a ticket at the gate. Dogs are welcome in the gardens, although they have to stay on a \
lead near the sheep. The glasshouse was built in 1874 and still has most of its original panes. Visitors must not \
pick flowers, fruit or seeds anywhere on the estate. Tea and cakes are served in the old stable from noon until \
five. Children under twelve must be accompanied by an adult near the lake. The maze takes most people about twenty \
minutes. Bicycles must be left in the racks beside the main entrance."""

REUSING = [
    "Rename the variable `low` to `shortages` in this function. Reply with the whole function."
    f"\n\n```python\n{_INVENTORY}```",
    "Replace `var` with `const` and `console.log` with `console.error`. Reply with the whole class."
    f"\n\n```js\n{_QUEUE}```",
    f"{_NOTICE}\n\nCopy out, word for word, every sentence above that mentions a date or a day of the week.",
    f"{_RULES}\n\nExtract the sentences that state a rule, exactly as they are written, as a list.",
]
CHAT = [
    "Why does bread go stale faster in the fridge?",
    "Give me some advice for my first week in a new job.",
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
    "What is the difference between a process and a thread?",
    "Plan a weekend in the mountains for a family with two small children.",
    "Write a polite email that asks my landlord to repair the heating.",
]
_TOPICS = ["tides", "vaccines", "inflation", "volcanoes", "chess", "bees", "jazz", "compilers"]
_ASKS = [
    "Explain {} to a child.",
    "Tell me about the history of {}.",
    "What do people get wrong about {}?",
    "Write a poem about {}.",
]
_ASKS += [
    "How can I learn more about {}?",
    "Why do {} matter?",
    "List surprising facts about {}.",
    "Write a quiz on {}.",
]
MANY = [_ASKS[(index + index // 8) % 8].format(_TOPICS[index % 8]) for index in range(64)]
