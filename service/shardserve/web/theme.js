// Light or dark: the system's choice, until the reader makes one.

const KEY = "shardserve-theme";
const toggle = document.getElementById("theme");
const system = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => (document.documentElement.dataset.theme ?? (system.matches ? "dark" : "light")) === "dark";

function apply(theme) {
  if (theme) document.documentElement.dataset.theme = theme;
  toggle.textContent = isDark() ? "Light" : "Dark";
}

function stored(theme) {
  try {
    return theme ? localStorage.setItem(KEY, theme) : localStorage.getItem(KEY);
  } catch {
    return null; // The browser forbids storage.
  }
}

toggle.addEventListener("click", () => {
  const theme = isDark() ? "light" : "dark";
  stored(theme);
  apply(theme);
});
system.addEventListener("change", () => apply());
apply(stored());
