// The values that have a fixed meaning in an export's signatures.
export const TAILS = 0; // a query's direction: which end of the triple it predicts
export const HEADS = 1;
export const NO_ID = -1;

export const VARIABLE_ID = -2; // in a displayed fact, any entity: "X"
