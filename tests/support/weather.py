"""A question that real Granite answers by calling a tool."""

# Granite's template explains its calls only where there is no system message, and then also puts
# today's date in the prompt.
SYSTEM = (
    "You are a helpful AI assistant with access to the following tools. When a tool is required, "
    "respond with <|tool_call|> followed by a JSON list of tools used."
)
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "The weather now.", "parameters": SCHEMA}
