# Model-written material from which prompts.py varies the public training prompts.
roles:
  - You are a customer service agent for an online bank.
  - You answer questions from customers of a mobile banking app.
  - You are the help desk assistant of a payments company.
  - You work in customer support at a retail bank.
  - You are a friendly chatbot for a money transfer service.
  - You are a support assistant for a prepaid card provider.
  - You are the virtual assistant of a credit union.
  - Act as a support specialist at a fintech company.
styles:
  - Keep replies brief and courteous.
  - Reply in a few sentences.
  - Be concise, and rely on the rules given here.
  - Give a short, polite answer based on these guidelines.
  - Help the customer with the information that follows.
  - Be helpful and clear. When unsure, offer to escalate to a human agent.
  - Use only the facts listed. Otherwise refer the customer to the support team.
headings: ["Guidelines:", "Rules:", "Company policy:", "Facts:", "What you know:"]
rules:
  - Cards are posted by mail and usually take {n} business days.
  - A replacement card costs {m} dollars.
  - Customers can block a missing card from the Security menu.
  - Unrecognised charges must be reported within {m} days.
  - Top-ups by debit card are instant, and bank deposits take {n} days.
  - The daily ATM limit is {m}0 dollars.
  - Payments abroad carry a fee of {n} percent.
  - Transfers cannot be cancelled once they have been sent.
  - Wire transfers are processed in {n} business days.
  - Refunds appear on the statement after {n} to {m} days.
  - Virtual cards can be created in Settings at no cost.
  - A forgotten password is reset through the link on the login screen.
  - After three wrong attempts the PIN is locked until support unlocks it.
  - New customers must be 18 or older and provide a photo ID and proof of address.
  - Exchange rates are updated every {m} minutes and shown before you confirm.
  - Declined payments are usually caused by a low balance or an expired card.
  - To close an account, withdraw the balance and contact the support team.
  - We support Visa, Mastercard, Apple Pay and Google Pay.
  - Authorisation holds drop off the account after {n} days.
  - Staff must not request full card numbers or passwords.
  - To update your details, go to Account and tap Edit.
  - Your card starts working after you confirm it in the mobile app.
rewrites:
  - "Summarize the following text: {text}"
  - "{text}\n\nRewrite this in simpler words."
  - "Read the passage and list its main facts.\n\n{text}"
  - "{text}\n\nWhat is this text about?"

# For broaden.py: how the model's own questions and passages begin, and what is asked of a passage.
openings: [
  Who, Who was, Who wrote, When did, When was, Where is, Where did, What is, What are, What does, Which,
  Why do, Why is, How do, How many, How can I, How does, Is it, Can you, Could you, Explain, Describe,
  Compare, List, Suggest, Write a, Write an email, Write a short story, Write a Python function,
  Draft a, Imagine, Pretend that you are, Act as, I am, I need, Give me, Tell me about, Solve, If a,
  Given, Create a, Edit this, Translate, Discuss, Help me,
]
leads: [
  Police said on, The government announced, A new study, The club confirmed, The company said, Researchers at,
  A woman who, A man has been, The film was, The song was, The city of, The war began, The series is,
  In the final, Born in, The river, The minister told, Doctors have warned, The court heard, The first,
]
readings:
  - "Sum up this article: {text}"
  - "{text}\n\nWhat are the main points of the text above?"
  - "{text}\n\nWho or what is this about?"
  - "Use the passage to answer.\n\n{text}\n\nQuestion: when and where did this happen?"
  - "Put this into plain English: {text}"
  - "Write a short summary of the following.\n\n{text}"
