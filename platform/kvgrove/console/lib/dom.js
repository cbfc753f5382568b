// A view is a function that describes elements with `h`. After each event and each answer, the
// page is patched to match, so focus, scrolling and typing outlive live updates.
// A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";
const TEXT = "#text";
const drawn = new WeakMap(); // by node: its key and props

/** `selector` is a tag with classes, as in "div.card". Children may be nested, null or false. */
export function h(selector, ...children) {
  const [first] = children;
  const hasProps = first?.constructor === Object;
  return new Description(selector, hasProps ? first : {}, children.slice(hasProps ? 1 : 0));
}

class Description {
  constructor(selector, props, children) {
    Object.assign(this, { selector, props, children });
  }
}

let mounted;
let pending = false;

export function mount(root, view) {
  mounted = { root, view };
  redraw();
}

export function redraw() {
  if (pending) return;
  pending = true;
  queueMicrotask(() => {
    pending = false;
    const focused = document.activeElement;
    patchChildren(mounted.root, [mounted.view()]);
    // Moving an element takes its focus away.
    if (document.activeElement === document.body && focused?.isConnected) {
      focused.focus({ preventScroll: true });
    }
  });
}

/** Each child with a key that holds while its neighbours come and go. */
function* keyed(children, path) {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) {
      yield* keyed(child, `${path}${index}.`);
    } else if (child instanceof Description) {
      yield [`${path}${child.selector}/${child.props.key ?? index}`, child];
    } else if (child != null && child !== false) {
      yield [`${path}${index}`, new Description(TEXT, {}, String(child))];
    }
  }
}

function patchChildren(parent, children) {
  const old = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.key ?? node, node]));
  const wanted = [...keyed(children, "")].map(([key, description]) => {
    const node = old.get(key) ?? create(parent, description.selector);
    old.delete(key);
    return [node, key, description];
  });
  for (const node of old.values()) node.remove();
  let next = parent.firstChild;
  for (const [node, key, description] of wanted) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    patch(node, key, description);
  }
}

function create(parent, selector) {
  if (selector === TEXT) return document.createTextNode("");
  const [tag, ...classes] = selector.split(".");
  const inSvg = tag === "svg" || parent.namespaceURI === SVG;
  const element = inSvg ? document.createElementNS(SVG, tag) : document.createElement(tag);
  element.classList.add(...classes);
  return element;
}

function patch(node, key, { selector, props, children }) {
  const before = drawn.get(node)?.props;
  drawn.set(node, { key, props });
  if (selector === TEXT) {
    if (node.data !== children) node.data = children;
    return;
  }
  patchChildren(node, children);
  for (const name in { ...before, ...props }) setProp(node, name, props[name], before?.[name]);
  if (!before) props.mounted?.(node);
}

function setProp(element, name, value, before) {
  if (name === "key" || name === "mounted") return;
  if (name.startsWith("on")) {
    element[name] = value ? (event) => handle(value, event) : null;
  } else if (name === "value") {
    if (element.value !== String(value ?? "")) element.value = value ?? "";
  } else if (name === "style") {
    for (const each in { ...before, ...value }) {
      if (value?.[each] !== before?.[each]) element.style.setProperty(each, value?.[each] ?? null);
    }
  } else if (value !== before) {
    const spelt = name.startsWith("aria-");
    if (value == null || (value === false && !spelt)) element.removeAttribute(name);
    else element.setAttribute(name, value === true && !spelt ? "" : value);
  }
}

async function handle(listener, event) {
  if (event.type === "submit") event.preventDefault();
  const work = listener(event);
  redraw();
  if (work instanceof Promise) {
    await work;
    redraw();
  }
}
