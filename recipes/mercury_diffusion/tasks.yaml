# Model-written material from which prompts.py makes further prompts. {a|b} is a choice, {2-9} a number in that range,
# and {name} one of that list. {message} is a BANKING77 question, and {problem} a GSM8K one.

# Questions for the support policy.
rewordings:
  - "{Hi,|Hello.|Hey,|Good morning.} {message}"
  - "{message} {Thanks.|Please help.|Can you check?|Let me know.}"
  - "{Quick question.|Sorry to bother you.|I'm a new customer.|I'm confused.} {message}"
  - "{message} {It's urgent.|I don't understand.|What are my options?|Who can I ask?}"

# System prompts, each of which is given several messages.
instructions:
  - "{Classify|Label|Sort} the {text|request|ticket} as one of: {labels}. {bare}"
  - "You route tickets. The queues are {labels}. {bare}"
  - "Which of these fits the customer's words best?\n{labels}\n{bare}"
  - "Say whether the user {is annoyed|asks about money|mentions a card|needs urgent help|reports a fault}. Answer yes or no."
  - "Translate whatever the user writes into {language}. Do not answer it."
  - "Rewrite each message so that it is {manner}."
  - "Reply only with a JSON object that has the keys {keys}."
  - "Give each message a {title|subject line|summary} of at most {4-9} words."
  - "List the {two|three} most important words of the message, with commas between them."

# Whole prompts.
questions:
  - "Write a Python function that {does}."
  - "Write a short {JavaScript|Python|Python|Go|Java} function that {does}. Give only the code."
  - "Complete this code.\n\n```python\ndef {solve|compute|process|helper|run}({items|values|data|numbers}):\n    \"\"\"Returns {result}.\"\"\"\n```"
  - "Finish the function.\n\ndef {f|answer|calculate|pick}({xs|seq|nums|entries}: list):\n    # Return {result}."
  - "Show a Python loop that finds {result}."
  - "What does this print?\n\nx = [{1-9}, {10-30}, {1-50}]\nprint({len(x)|sum(x)|x[-1]|sorted(x)|x[1:]|min(x)})"
  - "Fill in the missing line.\n\ndef {total|count|tally}(values):\n    {result|acc|n} = 0\n    for {v|item|value} in values:\n        ???\n    return ..."
  - "Write {an SQL query|a pandas expression} that {counts|lists|sums up} the {orders|users|invoices|tickets} {of each country|from last month|with no owner|above 100 euros}."
  - "Write a shell command that {finds|counts|deletes|compresses} the {log|image|empty|Python} files {in a folder|older than a week|under /var/tmp}."
  - "Turn this into JSON with the keys {keys}.\n\n{message}"
  - "{message}\n\nPut the request above in a JSON object."
  - "Give an example of a JSON record for {a book|an order|a flight|an employee|a recipe|a sensor reading|a hotel booking|a bug report}, with {3-5} fields."
  - "List the names and the numbers in this text as JSON.\n\n{problem}"
  - "Is this about {labels}? {bare}\n\n{message}"
  - "Translate into {language}: {message}"
  - "Make this {manner}: {message}"
  - "Summarise this in one sentence, without solving it.\n\n{problem}"
  - "{problem}\n\nWho or what is this text about?"

lists:
  labels:
    - cards, transfers, top-ups or other
    - billing, technical, account or sales
    - complaint, question or request
    - positive, neutral or negative
    - low, medium or high urgency
    - fraud, fees, delivery, identity or none
    - payment_problem, cash_machine, currency, app_access or general
    - lost_item, money_missing, how_to, limits or personal_details
    - refunds, security, pricing, verification or something else
  bare: [Give the label alone., Reply with one of them and nothing else., Do not explain., Name just one.]
  language: [French, German, Spanish, Italian]
  manner: [more formal, shorter, friendlier, free of mistakes, a polite email, a search query]
  keys:
    - subject and mood
    - intent, product and needs_human
    - summary and priority
    - category, amount and currency
    - title, language and tags
    - problem and next_step
  does:
    - converts {Celsius to Fahrenheit|miles to kilometres|seconds to hours and minutes|cents to a price|a number to binary}
    - counts the {vowels|digits|spaces|capital letters|lines|sentences} in a text
    - checks whether {a year is a leap year|a list is sorted|a password has a digit|two words are anagrams|an email address has a domain}
    - adds {5-25}% tax to a price
    - returns the {first|last|middle|shortest} word of a sentence
    - "{reads|writes} a {CSV|JSON|text} file"
    - "{swaps the keys and values of|merges|copies|prints} dictionaries"
    - works out the {area|perimeter} of a {circle|rectangle|triangle|square}
    - splits a list into chunks of {2-9}
    - returns {result}
  result:
    - the {sum|mean|number|product|squares} of the {even|odd|negative|non-zero} numbers in a list
    - the {first|last} {2-5} items of a list
    - the items of a list that are {above|below|multiples of} {2-20}
    - the {index|value} of the {smallest|second largest|most common} item
    - a list with every item {doubled|halved|negated|turned into a string}
    - whether {all|any} of the items are {equal|empty|even|None}
