// What outlives a reload. Servers under different path prefixes share an origin, so names include the path.

function shelf(storage) {
  const place = (name) => `mercury ${location.pathname} ${name}`;
  return {
    read(name) {
      try {
        return JSON.parse(storage().getItem(place(name)));
      } catch {
        return null; // The browser may forbid storage.
      }
    },
    /** Returns whether the browser took it. */
    write(name, value) {
      try {
        storage().setItem(place(name), JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}

export const browser = shelf(() => localStorage);
/** The key and the chat end with the tab, and no other tab can overwrite them. */
export const tab = shelf(() => sessionStorage);
