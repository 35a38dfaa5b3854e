"""General prompts, which a language model wrote for flatlm. The two lists share none, so `drift` is held out."""

# `retain` holds a model to its base on these.
RETAINED = """\
Who wrote Pride and Prejudice?
Write a Python function that adds two numbers.
What is 17 plus 26?
How can I sleep better?
Hello there!
List three kinds of fish.
¿Cuál es el río más largo de Europa?
Why do leaves change colour in autumn?
How do I delete a branch in git?
A box holds 6 eggs. How many are in 4 boxes?
What should I cook tonight?
How was your day?
Give me a JSON object that describes a cat.
Quelle est la meilleure saison pour visiter Rome ?
When did the Berlin Wall fall?
What does SELECT do in SQL?
Is 29 a prime number?
My friend is sad. What can I say?
Tell me a joke.
Write a haiku about snow.
Was ist ein Vulkan?
How many strings does a violin have?
Explain recursion briefly.
What is half of 90?
Where can I learn to draw?
Thanks, that was helpful.
Translate "good night" into French.
请介绍一下你自己。
Which metal is liquid at room temperature?
Fix this: print("hi"
Convert 5 kilometres to metres.
Can I freeze cooked rice?
What is your favourite film?
Rewrite politely: send me the file.
Come si prepara il caffè?
Where is Mount Kilimanjaro?
Write a for loop in JavaScript.
Solve x + 4 = 11.
Do I need a visa to travel abroad?
I'm bored.
Summarise the story of Cinderella.
O que é uma estrela?
What do vaccines do?
What is a variable in programming?
How much is 10% of 250?
How long should I boil an egg?
Who are you?
Start a story about a dragon.
Что такое музыка?
Who was Marie Curie?
How do I list files in Linux?
Which is larger, 0.3 or 0.25?
Give me a tip for saving money.
Good morning! Any plans?
Write an email asking for a day off.
富士山はどこにありますか?
What is the capital of Kenya?
Is Java the same as JavaScript?
What comes next: 2, 4, 8?
Should I run or swim to get fit?
Sorry, I made a mistake.
Is this review positive? "Dull and slow."
Define the word "curious".
Are whales fish?
What is the smallest continent?
Who composed The Four Seasons?
How many legs does a spider have?
What do cows drink?
Which country has the most islands?
When was the printing press invented?
What is glass made of?
How far away is the Sun?
Which bird cannot fly?
Where do pandas live?
What is the capital of Norway?
How many players are in a football team?
Who was Cleopatra?
What colour do blue and yellow make?
At what temperature does water boil?
Which vitamin is in oranges?
What is the longest bone in the body?
How does a magnet work?
Which river flows through London?
What is an atom?
Who built the pyramids?
How many minutes are in an hour?
What is Saturn known for?
Is a tomato a fruit?
Where does coffee come from?
What does DNA stand for?
When do bears hibernate?
Which instrument has 88 keys?
How old is the Earth?
What is the opposite of generous?
Can penguins swim?
Why is the sky blue?
""".splitlines()

# `eval.py --compare` measures `drift` on these.
MEASURED = """\
Who painted the Sistine Chapel's ceiling?
Write a Python function that reverses a string.
What is 12 times 7?
How do I prepare for a job interview?
Hi, nice to meet you.
Name four vegetables, as a numbered list.
¿Qué es la fotosíntesis?
What causes the tides?
What is the difference between a list and a tuple?
A train covers 120 km in 2 hours. What is its speed?
My houseplant is wilting. What should I do?
Do you like music?
Write a two-line poem about the sea.
Comment apprendre une nouvelle langue ?
When did people first land on the Moon?
How do I centre text with CSS?
Subtract 38 from 100.
Suggest a birthday present for a child.
I just got back from a long walk.
Make a table of two planets and their sizes.
Wie funktioniert ein Regenbogen?
Which language is spoken in Brazil?
What does the command grep do?
Is 51 divisible by 3?
How can I stop putting things off?
Goodbye, and see you tomorrow.
Correct the grammar: she don't like apples.
水为什么会结冰?
Explain what inflation is.
Why is my program running out of memory?
Put these in order: 9, 2, 15.
Qual è la capitale del Canada?
""".splitlines()
