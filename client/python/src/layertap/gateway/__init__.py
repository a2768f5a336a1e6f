"""OpenAI's completions and chat API over layertap servers: `python -m layertap.gateway --help`.

A request passes through _app (HTTP), _access (who may call), _bodies and _sampling (what is asked),
_plan (its runs), _call (the Trace), _choices (text and scores) and _formats (OpenAI's JSON).
"""
