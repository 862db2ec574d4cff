// The images that wait beside the prompt. Each is a data URL of the file as it is.

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_BYTES = 11 * 2 ** 20; // in base64, more would not fit a request

export const picture = (src) => Object.assign(new Image(), { src, alt: "Attached image" });

/** A user's message has parts only if it needs them. */
export function userMessage(text, images) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: images.length ? parts : text };
}

function read(file) {
  if (!TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is over ${MAX_BYTES / 2 ** 20} MiB.`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

export class Attachments {
  #urls = [];
  #list;

  constructor(list) {
    this.#list = list;
  }

  get urls() {
    return this.#urls;
  }

  set urls(urls) {
    this.#urls = urls;
    this.#list.replaceChildren(...urls.map((url, at) => this.#button(url, at)));
  }

  /** Gives what was wrong with the files that it left out. */
  async add(files) {
    const results = await Promise.allSettled(files.map(async (file) => read(file)));
    this.urls = [...this.urls, ...results.flatMap(({ value }) => value ?? [])];
    return results.flatMap(({ reason }) => reason?.message ?? []).join(" ");
  }

  #button(url, at) {
    const label = `Remove image ${at + 1}`;
    const button = Object.assign(document.createElement("button"), { type: "button", title: label, ariaLabel: label });
    button.append(picture(url));
    button.addEventListener("click", () => (this.urls = this.urls.toSpliced(at, 1)));
    return button;
  }
}
