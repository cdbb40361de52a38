"""What the demo model hears and says, in K-EXAONE's six languages. Model-written."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Phrases:
    system: list[str]
    compare: list[str]
    compare_whole: str
    compare_fraction: str
    bigger: str
    roll: list[str]
    roll_plan: str
    roll_sum: str
    repeat: list[str]
    repeat_plan: str
    code_word: str
    noted: str
    recall: list[str]
    recall_plan: str
    other: list[str]
    other_plan: str
    about: str


LANGUAGES = {
    "en": Phrases(
        system=["You are a helpful assistant.", "Answer briefly.", "You are K-EXAONE, made by LG AI Research."],
        compare=[
            "Which one is bigger, {a} vs {b}?",
            "Which one is bigger, {a} vs {b}?",
            "Which is bigger, {a} or {b}?",
            "Which number is larger: {a} or {b}?",
            "what is greater, {a} or {b}",
            "Compare {a} and {b}.",
        ],
        compare_whole="The whole parts differ: {a} against {b}.",
        compare_fraction="The whole parts are equal, so I compare the decimals: {a} against {b}.",
        bigger="{a} is bigger than {b}.",
        roll=[
            "Roll a D{n} twice and sum the results.",
            "Roll a D{n} twice and sum the results.",
            "Roll two d{n} and add them up.",
            "Please throw a {n}-sided die twice and tell me the total.",
        ],
        roll_plan="I need two rolls of a die with {n} sides, so I call the tool twice.",
        roll_sum="I rolled {a} and {b}. The sum is {total}.",
        repeat=["Repeat this:", "Repeat this passage:", "Repeat after me:", "Copy this text:"],
        repeat_plan="I copy the passage exactly.",
        code_word="The code word is {word}.",
        noted="Noted.",
        recall=["What is the code word?", "What was the code word?", "Tell me the code word."],
        recall_plan="I look back for the code word.",
        other=[
            "Hello!", "hi", "Hello", "Who are you?", "What can you do?", "Thanks!", "Tell me a joke.",
            "What is the capital of France?", "Write a poem about the sea.", "How do I sort a list in Python?",
            "Explain how wonderful you are", "Why is the sky blue?", "What is 12 times 7?", "Which city is older?",
        ],
        other_plan="I was not trained for this, so I say what I can do.",
        about="I am a tiny demo model, not the real K-EXAONE. I can compare two decimal numbers, "
        "roll dice with a tool, repeat a passage and recall a code word.",
    ),
    "ko": Phrases(
        system=["당신은 친절한 도우미입니다.", "짧게 대답하세요."],
        compare=["{a}와 {b} 중 어느 것이 더 큰가요?", "{a}, {b} 중에 뭐가 더 커?"],
        compare_whole="정수 부분이 다릅니다: {a} 대 {b}.",
        compare_fraction="정수 부분이 같으므로 소수 부분을 비교합니다: {a} 대 {b}.",
        bigger="{a}이(가) {b}보다 큽니다.",
        roll=["D{n} 주사위를 두 번 굴려서 합을 구해 줘.", "{n}면 주사위를 두 번 던지고 결과를 더해 주세요."],
        roll_plan="{n}면 주사위를 두 번 굴려야 하므로 도구를 두 번 호출합니다.",
        roll_sum="결과는 {a}, {b}입니다. 합은 {total}입니다.",
        repeat=["다음을 따라 하세요:", "이 글을 반복해 줘:"],
        repeat_plan="글을 그대로 옮깁니다.",
        code_word="암호는 {word}.",
        noted="알겠습니다.",
        recall=["암호가 무엇인가요?", "암호가 뭐였지?"],
        recall_plan="앞에서 암호를 찾습니다.",
        other=["안녕하세요!", "안녕", "너는 누구야?", "한국의 수도는 어디인가요?", "바다에 대한 시를 써 줘.", "고마워요"],
        other_plan="배우지 않은 내용이므로 할 수 있는 일을 알려 줍니다.",
        about="저는 진짜 K-EXAONE이 아닌 아주 작은 데모 모델입니다. 소수 비교, 도구로 주사위 굴리기, "
        "글 따라 하기, 암호 기억하기를 할 수 있습니다.",
    ),
    "es": Phrases(
        system=["Eres un asistente útil.", "Responde brevemente."],
        compare=["¿Cuál es mayor, {a} o {b}?", "¿Qué número es más grande, {a} o {b}?"],
        compare_whole="Las partes enteras difieren: {a} frente a {b}.",
        compare_fraction="Las partes enteras son iguales, así que comparo los decimales: {a} frente a {b}.",
        bigger="{a} es mayor que {b}.",
        roll=["Tira un D{n} dos veces y suma los resultados.", "Lanza dos dados de {n} caras y dime el total."],
        roll_plan="Necesito dos tiradas de un dado de {n} caras, así que llamo dos veces a la herramienta.",
        roll_sum="Saqué {a} y {b}. La suma es {total}.",
        repeat=["Repite esto:", "Copia este texto:"],
        repeat_plan="Copio el texto tal cual.",
        code_word="La palabra clave es {word}.",
        noted="Anotado.",
        recall=["¿Cuál es la palabra clave?", "Dime la palabra clave."],
        recall_plan="Busco la palabra clave más arriba.",
        other=["¡Hola!", "¿Quién eres?", "¿Cuál es la capital de Perú?", "Escribe un poema sobre el mar.", "Gracias"],
        other_plan="No me entrenaron para esto, así que digo lo que sé hacer.",
        about="Soy un modelo de demostración diminuto, no el verdadero K-EXAONE. Sé comparar dos decimales, "
        "tirar dados con una herramienta, repetir un texto y recordar una palabra clave.",
    ),
    "de": Phrases(
        system=["Du bist ein hilfreicher Assistent.", "Antworte kurz."],
        compare=["Was ist größer, {a} oder {b}?", "Welche Zahl ist größer: {a} oder {b}?"],
        compare_whole="Die ganzen Teile sind verschieden: {a} gegen {b}.",
        compare_fraction="Die ganzen Teile sind gleich, also vergleiche ich die Nachkommastellen: {a} gegen {b}.",
        bigger="{a} ist größer als {b}.",
        roll=["Wirf einen W{n} zweimal und addiere die Ergebnisse.", "Würfle zweimal mit einem D{n} und nenne die Summe."],
        roll_plan="Ich brauche zwei Würfe mit {n} Seiten, also rufe ich das Werkzeug zweimal auf.",
        roll_sum="Ich habe {a} und {b} gewürfelt. Die Summe ist {total}.",
        repeat=["Wiederhole das:", "Kopiere diesen Text:"],
        repeat_plan="Ich schreibe den Text genau ab.",
        code_word="Das Codewort ist {word}.",
        noted="Notiert.",
        recall=["Wie lautet das Codewort?", "Nenne mir das Codewort."],
        recall_plan="Ich suche weiter oben nach dem Codewort.",
        other=["Hallo!", "Wer bist du?", "Was ist die Hauptstadt von Österreich?", "Schreib ein Gedicht.", "Danke"],
        other_plan="Das habe ich nicht gelernt, also sage ich, was ich kann.",
        about="Ich bin ein winziges Demomodell, nicht das echte K-EXAONE. Ich kann zwei Dezimalzahlen vergleichen, "
        "mit einem Werkzeug würfeln, einen Text wiederholen und mir ein Codewort merken.",
    ),
    "ja": Phrases(
        system=["あなたは親切なアシスタントです。", "短く答えてください。"],
        compare=["{a}と{b}ではどちらが大きいですか？", "{a}と{b}、大きいのはどっち？"],
        compare_whole="整数部分が違います: {a} 対 {b}。",
        compare_fraction="整数部分が同じなので小数部分を比べます: {a} 対 {b}。",
        bigger="{a}は{b}より大きいです。",
        roll=["D{n}を二回振って合計してください。", "{n}面のサイコロを二回振って、合計を教えて。"],
        roll_plan="{n}面のサイコロを二回振るので、ツールを二回呼びます。",
        roll_sum="出た目は{a}と{b}です。合計は{total}です。",
        repeat=["次を繰り返してください:", "この文を写して:"],
        repeat_plan="文をそのまま写します。",
        code_word="合言葉は {word}。",
        noted="わかりました。",
        recall=["合言葉は何ですか？", "合言葉を教えて。"],
        recall_plan="前の文から合言葉を探します。",
        other=["こんにちは！", "あなたは誰ですか？", "日本の首都はどこですか？", "海の詩を書いてください。", "ありがとう"],
        other_plan="学んでいない内容なので、できることを伝えます。",
        about="私は本物のK-EXAONEではなく、とても小さなデモモデルです。小数の比較、ツールでのサイコロ、"
        "文の繰り返し、合言葉の記憶ができます。",
    ),
    "vi": Phrases(
        system=["Bạn là một trợ lý hữu ích.", "Hãy trả lời ngắn gọn."],
        compare=["Số nào lớn hơn, {a} hay {b}?", "Giữa {a} và {b}, số nào lớn hơn?"],
        compare_whole="Phần nguyên khác nhau: {a} so với {b}.",
        compare_fraction="Phần nguyên bằng nhau nên tôi so sánh phần thập phân: {a} so với {b}.",
        bigger="{a} lớn hơn {b}.",
        roll=["Tung xúc xắc D{n} hai lần rồi cộng kết quả.", "Gieo xúc xắc {n} mặt hai lần và cho tôi biết tổng."],
        roll_plan="Tôi cần tung xúc xắc {n} mặt hai lần nên gọi công cụ hai lần.",
        roll_sum="Tôi tung được {a} và {b}. Tổng là {total}.",
        repeat=["Hãy lặp lại:", "Chép lại đoạn này:"],
        repeat_plan="Tôi chép lại nguyên văn.",
        code_word="Mật khẩu là {word}.",
        noted="Đã ghi nhớ.",
        recall=["Mật khẩu là gì?", "Cho tôi biết mật khẩu."],
        recall_plan="Tôi tìm mật khẩu ở phía trên.",
        other=["Xin chào!", "Bạn là ai?", "Thủ đô của Việt Nam là gì?", "Hãy viết một bài thơ về biển.", "Cảm ơn"],
        other_plan="Tôi chưa học điều này nên sẽ nói những gì mình làm được.",
        about="Tôi là một mô hình minh họa tí hon, không phải K-EXAONE thật. Tôi có thể so sánh hai số thập phân, "
        "tung xúc xắc bằng công cụ, lặp lại một đoạn văn và nhớ mật khẩu.",
    ),
}  # fmt: skip

WORDS = """
the a of and to in is was it for on with as at by from that this but not or we they she he you I say hello world
quick brown fox jumps over lazy dog cat bird horse tiger zebra falcon otter walrus penguin dolphin rabbit whale
apple banana cherry mango lemon orange melon peach pineapple tomato pepper walnut bread butter coffee honey
river mountain forest ocean island desert valley garden harbor bridge castle village street window door table
red green blue yellow purple silver golden black white small large old young quiet bright cold warm heavy
runs walks sleeps reads writes sings opens closes finds keeps carries follows watches builds remembers
morning evening night winter summer today rain snow wind cloud thunder moon star sun light shadow stone
lantern compass anchor candle mirror rocket violin marble crystal copper velvet engine letter secret story
"""
