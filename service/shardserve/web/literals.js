// Python's arguments, parsed and never run. They are written afresh, so a shared address cannot smuggle code in.
// A value is null, a boolean, a string, an array, a Map or a Literal.

/** A number, or bytes, as each language spells it. `number` is a BigInt for an int. */
class Literal {
  constructor(json, python, number) {
    Object.assign(this, { json, python, number });
  }
}

const TOKEN = /\s*(b?"(?:[^"\\]|\\.)*"|b?'(?:[^'\\]|\\.)*'|[A-Za-z_][\w.]*|(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\*\*|\/\/|\S)/gy;
const WORDS = new Map([["True", true], ["False", false], ["None", null]]);
const ESCAPES = { n: "\n", t: "\t", r: "\r", 0: "\0", "\\": "\\", "'": "'", '"': '"' };
const MAX_DIGITS = 400;

/** The Literal of a BigInt or a Number; `source` is the arithmetic that gave it. */
export function number(value, source) {
  if (typeof value === "bigint") return new Literal(String(value), source ?? String(value), value);
  if (!Number.isFinite(value)) return new Literal(`{"float": "${value}"}`, `float("${value}")`, value);
  const digits = Object.is(value, -0) ? "-0.0" : String(value).replace(/^-?\d+$/, "$&.0");
  return new Literal(digits, source ?? digits, value);
}

function bytes(text) {
  const escape = (byte) => `\\x${byte.charCodeAt(0).toString(16).padStart(2, "0")}`;
  return new Literal(`{"base64": "${btoa(text)}"}`, `b"${text.replace(/[^ !#-[\]-~]/g, escape)}"`);
}

function string(token) {
  const isBytes = token[0] === "b";
  if (isBytes && /[^\0-\x7f]/.test(token)) throw new Error("bytes take only ASCII, and escapes such as \\xff");
  const unescape = (all, code) => (code.length > 1 ? String.fromCharCode(parseInt(code.slice(1), 16)) : (ESCAPES[code] ?? all));
  const text = token.slice(1 + isBytes, -1).replace(/\\(x[\da-f]{2}|u[\da-f]{4}|.)/gi, unescape);
  return isBytes ? bytes(text) : text;
}

function calculate(left, sign, right) {
  let [a, b] = [left?.number, right?.number];
  if (a == null || b == null) throw new Error(`${sign} needs numbers`);
  if (sign[0] === "/" && !b) throw new Error("this divides by zero");
  const isWhole = typeof a === "bigint" && typeof b === "bigint" && sign !== "/" && !(sign === "**" && b < 0);
  if (!isWhole) [a, b] = [Number(a), Number(b)];
  if (isWhole && sign === "**" && String(a).length * Number(b) > MAX_DIGITS) throw new Error("this power is too large");
  const floor = () => (isWhole ? (a - (((a % b) + b) % b)) / b : Math.floor(a / b));
  const result = { "+": () => a + b, "-": () => a - b, "*": () => a * b, "/": () => a / b, "//": floor, "**": () => a ** b }[sign]();
  return number(result, [left.python, right.python].join(sign === "**" ? sign : ` ${sign} `));
}

/** The arguments of a call, as a Map by name. `names` are those that may be given by position. */
export function parseArguments(text, names) {
  const tokens = [...text.matchAll(TOKEN)].map((found) => found[1]);
  const accept = (...wanted) => wanted.includes(tokens[0]) && tokens.shift();
  const fail = (wanted) => {
    throw new Error(`expected ${wanted}, but found ${tokens[0] ?? "the end"}`);
  };
  const chain = (signs, read) => () => {
    let value = read();
    for (let sign; (sign = accept(...signs)); ) value = calculate(value, sign, read());
    return value;
  };
  const expression = chain(["+", "-"], chain(["*", "/", "//"], signed));

  function signed() {
    if (accept("-")) {
      const value = signed();
      return value?.number == null ? fail("a number after -") : number(-value.number, `-${value.python}`);
    }
    const base = atom();
    return accept("**") ? calculate(base, "**", signed()) : base;
  }

  /** Items up to `closer`, and whether a comma came after any. */
  function items(closer, read) {
    const found = [];
    let hasComma = false;
    while (tokens[0] !== closer) {
      found.push(read());
      if (accept(",")) hasComma = true;
      else if (tokens[0] !== closer) fail(closer ? `a comma or ${closer}` : "a comma");
    }
    tokens.shift();
    return [found, hasComma];
  }

  function atom() {
    if (accept("[")) return items("]", expression)[0];
    if (accept("{")) return new Map(items("}", () => [String(expression()), accept(":") ? expression() : fail("a colon")])[0]);
    if (accept("(")) {
      const [found, hasComma] = items(")", expression);
      if (hasComma || !found.length) return found;
      return found[0]?.number == null ? found[0] : number(found[0].number, `(${found[0].python})`);
    }
    const token = tokens[0] ?? "";
    if (/^b?["']./.test(token)) return string(tokens.shift());
    if (/^\.?\d/.test(token)) return number((/^[\d_]+$/.test(token) ? BigInt : Number)(tokens.shift().replaceAll("_", "")));
    if (WORDS.has(token)) return WORDS.get(tokens.shift());
    if (/^np\.(bool|u?int\d+|float\d+)$/.test(token)) return tokens.shift().slice(3);
    if (/^(np|math)\.(nan|inf)$/.test(token)) return number(tokens.shift().endsWith("nan") ? NaN : Infinity);
    if (["float", "int"].includes(token) && tokens[1] === "(") return converted(tokens.shift(), atom());
    if (/^[A-Za-z_]\w*$/.test(token)) throw new Error(`${token} is not a value; text needs quotes, as in "${token}"`);
    return fail("a value");
  }

  const given = new Map();
  let position = 0;
  items(undefined, () => {
    const isNamed = tokens[1] === "=" && /^[A-Za-z_]\w*$/.test(tokens[0]);
    const name = isNamed ? tokens.splice(0, 2)[0] : position === given.size && names[position++];
    const value = expression();
    if (!name) throw new Error(`${python(value)} needs a name, as in name=${python(value)}`);
    if (given.has(name)) throw new Error(`${name} is given twice`);
    given.set(name, value);
  });
  return given;
}

function converted(type, value) {
  const text = String(value?.number ?? value).replace(/inf(inity)?$/i, "Infinity");
  if (type === "int" ? !/^-?\d+$/.test(text) : Number.isNaN(Number(text)) && !/^nan$/i.test(text)) throw new Error(`${type}() cannot take ${text}`);
  return number(type === "int" ? BigInt(text) : Number(text));
}

/** A value from one in the server's JSON, where each awkward one names its type. */
export function fromTagged(value) {
  if (Array.isArray(value)) return value.map(fromTagged);
  if (value?.constructor !== Object) return value;
  if (value.base64 != null) return bytes(atob(value.base64));
  if (value.int ?? value.float) return value.int ? number(BigInt(value.int)) : number(Number(value.float));
  return new Map(Object.entries(value).map(([name, item]) => [name, fromTagged(item)]));
}

const word = (value) => [...WORDS].find(([, meaning]) => meaning === value)?.[0];
const members = (map, write) => `{${[...map].map(([name, value]) => `${JSON.stringify(name)}: ${write(value)}`).join(", ")}}`;

export function python(value) {
  if (Array.isArray(value)) return `(${value.map(python).join(", ")}${value.length === 1 ? "," : ""})`;
  return value instanceof Map ? members(value, python) : (value?.python ?? word(value) ?? JSON.stringify(value));
}

export const keywords = (given) => [...given].map(([name, value]) => `${name}=${python(value)}`);

/** JSON text; with `isPython`, the same document as Python spells it. */
export function json(value, isPython = false) {
  const write = (item) => json(item, isPython);
  if (Array.isArray(value)) return `[${value.map(write).join(", ")}]`;
  return value instanceof Map ? members(value, write) : (value?.json ?? ((isPython && word(value)) || JSON.stringify(value)));
}
