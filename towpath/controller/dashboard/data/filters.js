// A page's filters live in its address, so that they outlast a reload and the Back button.

/** Returns the present values, and a function that changes some and then calls `onChange`. */
export function addressFilters(defaults, onChange) {
  const [path, query] = location.hash.split("?");
  const saved = new URLSearchParams(query);
  const values = Object.fromEntries(
    Object.entries(defaults).map(([name, usual]) => {
      // A list gives the values that are allowed, of which the first is the default.
      const value = saved.get(name) ?? "";
      return [name, !Array.isArray(usual) || usual.includes(value) ? value : usual[0]];
    }),
  );
  function change(changed) {
    Object.assign(values, changed);
    const kept = Object.entries(values).filter(
      ([name, value]) => value !== [defaults[name]].flat()[0],
    );
    history.replaceState(null, "", `${path || "#/apps"}?${new URLSearchParams(kept)}`);
    onChange();
  }
  return [values, change];
}
