// IndexedDB, as promises. A conversation has a record under its id in each table, so that the list need not read
// the messages with their images, and a keystroke need not write them.

const TABLES = ["summaries", "histories", "drafts"];

let opening;

function database() {
  return opening ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("treadle-chat", 1);
    request.onupgradeneeded = () => TABLES.forEach(name => request.result.createObjectStore(name));
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      // The browser closes it when the site's data is cleared.
      request.result.onclose = () => opening = null;
      resolve(request.result);
    };
  });
}

/** Does all of `work` or none of it. Resolves to what it returned, once its requests have their results. */
async function transact(mode, work) {
  const transaction = (await database()).transaction(TABLES, mode);
  const result = work(Object.fromEntries(TABLES.map(name => [name, transaction.objectStore(name)])));
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  return result;
}

export const read = async (table, id) => (await transact("readonly", tables => tables[table].get(id))).result;

export const readSummaries = async () => (await transact("readonly", ({summaries}) => summaries.getAll())).result;

export const writeDraft = (id, draft) => transact("readwrite", ({drafts}) => drafts.put(draft, id));

export const erase = id => transact("readwrite", tables => TABLES.forEach(name => tables[name].delete(id)));

/** Writes nothing, and resolves to false, if what is stored is not the revision that this one was made from. */
export async function writeHistory(summary, history, formerRevision) {
  let isWritten = false;
  await transact("readwrite", ({summaries, histories}) => {
    summaries.get(summary.id).onsuccess = ({target: {result: stored}}) => {
      if (stored && stored.revision !== formerRevision) return;
      summaries.put(summary, summary.id);
      histories.put({...history, revision: summary.revision}, summary.id);
      isWritten = true;
    };
  });
  return isWritten;
}
