# Model-written questions for `mercury convert` to use when it is given no data.
# Each template is filled with each subject of its group.
people:
  templates: ["Who was {}?", "What is {} known for?", "When and where was {} born?", "Write a short biography of {}.", "Why is {} important in history?", "who influenced {}"]
  subjects: Marie Curie, Napoleon, Cleopatra, Isaac Newton, Jane Austen, Nelson Mandela, Mozart, Abraham Lincoln, Frida Kahlo, Charles Darwin, Gandhi, Shakespeare, Ada Lovelace, Elvis Presley, Queen Victoria, Julius Caesar, Muhammad Ali, Walt Disney, Mark Twain, Picasso, Aristotle, Winston Churchill, Rosa Parks, Neil Armstrong, Babe Ruth
places:
  templates: ["Where is {} located?", "What is the history of {}?", "Plan a weekend trip to {}.", "How did {} get its name?", "Write a blog post about visiting {}.", "how many people live near {}"]
  subjects: Tokyo, the Nile, Mount Everest, Berlin, the Grand Canyon, Sydney, Iceland, the Amazon, New Orleans, Venice, Kenya, the Great Wall, Toronto, the Sahara, Scotland, Mumbai, the Panama Canal, Alaska, Athens, Peru, the Mississippi, Moscow
works:
  templates: ["When did {} come out?", "Who created {}?", "What is {} about?", "Write a review of {}.", "who are the main characters in {}", "What awards did {} win?"]
  subjects: Star Wars, The Hobbit, Titanic, The Simpsons, Moby Dick, Breaking Bad, Hamlet, Toy Story, Doctor Who, The Godfather, Harry Potter, Friends, Jurassic Park, The Wizard of Oz, Minecraft, Abbey Road, Sherlock Holmes, The Lion King
ideas:
  templates: ["What is {}?", "Explain {} to a child.", "Why does {} matter?", "List three key facts about {}.", "Describe how {} works, with an example.", "What are common misconceptions about {}?"]
  subjects: photosynthesis, inflation, gravity, democracy, machine learning, evolution, the immune system, climate change, electricity, the Supreme Court, plate tectonics, the stock market, DNA, the water cycle, encryption, probability, the Industrial Revolution, the Cold War, quantum mechanics, the internet, vaccination, solar power, free trade, the Electoral College, the human heart, the World Cup, the Olympic Games, Buddhism, the Renaissance, cell division, taxation, the United Nations
tasks:
  templates: ["How do I {}?", "Give me tips to {}.", "Write an email asking a friend to help me {}.", "Write a short story about someone trying to {}.", "What mistakes do people make when they {}?"]
  subjects: bake bread, learn a language, prepare for an interview, run a marathon, save money, grow tomatoes, sleep better, train a puppy, buy a house, start a business, fix a bicycle, give a speech, reset a router, return a parcel, cancel a subscription, study for exams
code:
  templates: ["Write a Python function to {}.", "How can I {} in JavaScript?", "Explain an algorithm to {}."]
  subjects: reverse a string, sort a list, find prime numbers, read a file, count words, compute a factorial, merge two arrays, remove duplicates, parse JSON, search a binary tree, check for a palindrome, find the largest number
