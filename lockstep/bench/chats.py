"""Requests for the drafts suite. A model wrote them, and their texts are made up."""

_MEMO = (
    "The warehouse on Mill Road will close for stocktaking from Monday 3 March until Wednesday 5 "
    "March. Orders that arrive during those days will be held, and shipped on Thursday in the "
    "order in which they were recieved. Customers who need them sooner should telephone the sales "
    "office before noon on Friday. Staff from the packing hall are asked to report to the loading "
    "bay at eight, and to bring their own gloves. Lunch will be provided on all three days."
)
_CODE = """def summarise(rows, limit):
    totals = {}
    for row in rows:
        name = row["customer"].strip().lower()
        if not name:
            continue
        totals[name] = totals.get(name, 0) + row["amount"]
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [f"{name}: {amount:.2f}" for name, amount in ranked[:limit]]
"""
_SETTINGS = """{
  "service": "billing",
  "replicas": 3,
  "database": {"host": "db.internal", "port": 5432, "pool_size": 20, "timeout_seconds": 30},
  "features": ["invoices", "refunds", "reminders"],
  "logging": {"level": "info", "format": "json"}
}"""
_TERMS = (
    "1. The tenant shall pay the rent on the first day of each month.\n"
    "2. The landlord shall keep the roof, the outer walls and the heating in good repair, and "
    "shall begin any such repair within seven days of being told in writing that it is needed.\n"
    "3. No animal may be kept on the premises without the landlord's consent.\n"
    "4. Either party may end this agreement by giving the other two months' written notice, which "
    "must expire on the last day of a month, and the deposit shall then be returned at once."
)
_CLASS = """class Basket:
    def __init__(self, owner):
        self.owner = owner
        self.items = {}

    def add(self, name, price, count=1):
        if count < 1:
            raise ValueError("count must be positive")
        self.items[name] = (price, count)

    def total(self):
        return sum(price * count for price, count in self.items.values())
"""
_SCRIPT = """async function loadOrders(customerId, limit) {
  const response = await fetch(`/api/customers/${customerId}/orders?limit=${limit}`);
  if (!response.ok) {
    throw new Error(`Request failed with status ${response.status}`);
  }
  const orders = await response.json();
  return orders.filter((order) => order.status !== "cancelled").map((order) => order.id);
}
"""
_QUERY = """SELECT c.name, c.country, COUNT(o.id) AS order_count, SUM(o.amount) AS revenue
FROM customers AS c
JOIN orders AS o ON o.customer_id = c.id
WHERE o.status = 'shipped' AND o.amount > 100
GROUP BY c.name, c.country
HAVING COUNT(o.id) >= 3
ORDER BY revenue DESC, c.name ASC
LIMIT 20;
"""
_NOTICE = (
    "The library on Station Street will open an hour later than usual during the summer, while "
    "the roof of the reading room is being repaired. Books that fall due in those weeks may be "
    "returned to any other branch, or left in the box beside the side door. The children's story "
    "hour moves to the town hall, where it will be held on Saturday mornings. Members who have "
    "reserved a desk will be offered one in the map room instead."
)

CHATS = {
    # Granite answers each of these with the prompt's own text, nearly unchanged.
    "Copying": (
        f"Rename the class to `Cart`, and give back the code only.\n\n```python\n{_CLASS}```",
        f"Rename the function to `getOrders`, and give back the code only.\n\n```js\n{_SCRIPT}```",
        f"Change the limit to 50, and give back the query only.\n\n```sql\n{_QUERY}```",
        f"Repeat this text exactly, word for word.\n\n{_NOTICE}",
    ),
    "Editing and quoting": (
        f"Correct the spelling in this memo, and give back the whole memo.\n\n{_MEMO}",
        f"Rename `totals` to `sums` in this function, and give back the code only.\n\n{_CODE}",
        f"Set the replicas to 5, and give back the whole file only.\n\n{_SETTINGS}",
        f"Quote clauses 2 and 4 word for word.\n\n{_TERMS}",
    ),
    "Ordinary chat": (
        "Why is the sky blue?",
        "Suggest some things to do on a rainy weekend with two small children.",
        "How do I get better at giving talks at work?",
        "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    ),
}
